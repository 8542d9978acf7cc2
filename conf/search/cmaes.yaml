defaults: [tpe, _self_]

sampler: cmaes
