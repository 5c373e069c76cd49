model: model
val_dataset: data.csv
result_path: out.jsonl
template: chatml
system: Answer with a number alone, and say nothing else, whatever the question may be.
max_new_tokens: 4
temperature: 0.5
stop_words: [Question]
n: 2
