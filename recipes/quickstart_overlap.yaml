# The quickstart with sampling and training at the same time, on one rank each.
extends: quickstart.yaml
output_dir: runs/quickstart-overlap
rollout: {max_staleness: 2}
launch: {processes: 2}
