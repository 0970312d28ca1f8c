# Llama 3.1 8B on a chat data set from the hub. The model is gated: accept its licence, then run `hf auth login`.
model: meta-llama/Llama-3.1-8B-Instruct
output_dir: runs/llama-8b

data:
  train: {path: HuggingFaceH4/no_robots, split: train}
  eval: {path: HuggingFaceH4/no_robots, split: test}
  max_length: 4096

train:
  batch_size: 16
  learning_rate: 2e-4
  eval_every: 100
