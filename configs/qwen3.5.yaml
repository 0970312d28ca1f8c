# Qwen3.5 9B on a chat data set from the hub. Its vision tower is not loaded.
model: Qwen/Qwen3.5-9B
output_dir: runs/qwen3.5

data:
  train: {path: HuggingFaceH4/no_robots, split: train}
  eval: {path: HuggingFaceH4/no_robots, split: test}
  max_length: 4096
  template_args: {enable_thinking: false}  # these answers have no reasoning

train:
  batch_size: 16
  learning_rate: 2e-4
  eval_every: 100
