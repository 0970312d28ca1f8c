# The worked example's second run: DPO on the first one's wrong answers.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/banking77-mistakes

lora: {init_from: runs/banking77}

data:
  train: answers.csv
  columns:
    prompt: "Topic: {Topic}\n{Message}"
    completion: Intent
    rejected: prediction
  ignore: [prediction_cut]

train:
  batch_size: 8
  learning_rate: 2e-5
