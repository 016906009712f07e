# An `openai` agent on a CPU, with the calculator recipe's model. It needs `pip install openai`.
extends: recipes/calculator.yaml
output_dir: runs/compacting-agent

data:
  environment: compacting_agent.py:play
  environment_kwargs: {budget: 8}   # this model has never seen two questions in one chat, so the agent always compacts
  concurrency: 4
