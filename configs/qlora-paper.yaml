# The recipe of the QLoRA paper (Dettmers et al., 2023) for its 7B and 13B models, on its Guanaco data.
model: huggyllama/llama-7b
output_dir: runs/qlora-paper

quantization: {type: nf4, block_size: 64, double_quant: true}
lora: {r: 64, alpha: 16, dropout: 0.1, target_modules: all-linear}

data:
  train: timdettmers/openassistant-guanaco
  max_length: 512

train:
  batch_size: 16
  max_steps: 1875
  learning_rate: 2e-4
  schedule: constant
  warmup: 0
  max_grad_norm: 0.3
  optimizer: paged_adamw_32bit
