# Teaches a small Llama to turn a café order into a till ticket. It needs no GPU and no token.
# The data is model-written: invented orders, put together from templates.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/llama

quantization:
  type: nf4
  block_size: 64
  double_quant: true

lora: {r: 16, alpha: 32, dropout: 0.0, target_modules: all-linear}

data:
  train: orders.jsonl
  eval: 0.05

train:
  batch_size: 8
  epochs: 1
  learning_rate: 1e-3
  eval_every: 30
  optimizer: paged_adamw_32bit
