# Gemma 4 E4B on a chat data set from the hub. Its vision and audio towers are not loaded.
model: google/gemma-4-E4B-it
output_dir: runs/gemma4

data:
  train: {path: HuggingFaceH4/no_robots, split: train}
  eval: {path: HuggingFaceH4/no_robots, split: test}
  max_length: 4096

train:
  batch_size: 16
  learning_rate: 2e-4
  eval_every: 100
