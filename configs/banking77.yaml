# The worked example of docs/example.md: the 77 intents of Banking77 (Casanueva et al., 2020), from a spreadsheet.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/banking77

quantization: {rounding: calibrated}

data:
  train: tickets.xlsx
  columns:
    prompt: "Topic: {Topic}\n{Message}"
    completion: Intent
  system: Answer with the intent of the bank customer's message.

train:
  batch_size: 16
  max_steps: 100  # a sixth of the rows, to suit a CPU
  learning_rate: 1e-3
