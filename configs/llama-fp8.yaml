# Adapters on a compressed-tensors FP8 checkpoint.
model: RedHatAI/Llama-3.2-1B-Instruct-FP8-dynamic
output_dir: runs/llama-fp8

quantization:
  type: dequantize  # dense at load; `none` gives the same results and keeps the weights in FP8

data:
  train: qlora_kit/starter/orders.jsonl
  eval: 0.05

train:
  batch_size: 8
  learning_rate: 5e-4
