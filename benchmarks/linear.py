"""The linear baseline beside its peers

`model=linear` on all voxels of MCIC, 10×10 folds, as a process with a cold cache, divided by 100. The peers run in an
environment of their own on five outer folds: nilearn's `Decoder("svc")`, and PHOTONAI's linear SVC with three values of
C and three inner folds. The AUCs are means over those same five folds. The `Decoder` picks its C on the fold that it
scores, which favours it.
"""

import json
import subprocess
import sys
from pathlib import Path

import harness

PEERS = Path(__file__).parents[1] / ".venv-peers"


def measure():
    if not PEERS.exists():
        subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
        subprocess.run([PEERS / "bin/pip", "install", "--quiet", "nilearn==0.14.*", "photonai==2.5.*"], check=True)
    rows = []
    with harness.create_temporary_directory() as directory:
        fold_seconds = harness.time_sweeps(["train", "model=linear", *harness.MCIC], directory).seconds / 100
        harness.time_sweeps(
            ["train", "model=linear", "cv.folds=5", "cv.repeats=1", "hydra.run.dir=out", *harness.MCIC], directory
        )
        for peer, name in [("nilearn", "nilearn"), ("photonai", "PHOTONAI")]:
            script = [PEERS / "bin/python", Path(__file__).with_name("peer.py"), peer]
            timing = harness.time_command(
                [*script, harness.DATA / "mcic/participants.csv", "out/predictions.csv"], directory
            )
            peer_result = json.loads(next(line for line in timing.output.splitlines() if line.startswith('{"seconds')))
            rows.append(
                [
                    name,
                    f"{peer_result['seconds']:.0f} s",
                    f"{peer_result['seconds'] / fold_seconds:,.0f}×",
                    f"{peer_result['auc']:.3f}",
                ]
            )
    rows.insert(0, ["sweeps", f"{fold_seconds:.2f} s", "", f"{peer_result['sweeps_auc']:.3f}"])
    return harness.format_table(["", "an outer fold", "ratio", "AUC"], rows)
