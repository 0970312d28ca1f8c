# The worked example of docs/example.md: the 77 intents of Banking77 (Casanueva et al., 2020), straight from its CSV.
model: HuggingFaceTB/SmolLM2-360M-Instruct
output_dir: runs/banking77

data:
  train: banking77_train.csv
  columns: {prompt: text, completion: category}
  system: Answer with the intent of the bank customer's message.

train:
  batch_size: 16
  max_steps: 200  # a third of an epoch, to suit a CPU
  learning_rate: 1e-3
