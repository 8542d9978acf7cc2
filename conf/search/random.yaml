defaults: [tpe, _self_]

sampler: random
