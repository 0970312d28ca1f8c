# Goes on from the run of configs/llama.yaml, with DPO. The café now serves oat milk unless an order names another.
# The data is model-written: invented orders with a better and a worse ticket, put together from templates.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/oat

lora: {init_from: runs/llama}

data:
  train: configs/oat.jsonl
  eval: 0.1

train:
  batch_size: 8
  epochs: 1
