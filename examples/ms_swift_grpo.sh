#!/bin/sh
# ms-swift's GRPO with swiftlite's rollouts: teach a small model to answer briefly. Needs `pip install ms-swift`.
#
# The one flag that matters is `--rollout_backend native`. Flags that you give this script override those below.
set -e

sums=$(mktemp -d)
trap 'rm -r "$sums"' EXIT
for a in 1 2 3 4 5 6 7 8 9; do
    for b in 1 2 3 4 5 6 7 8 9; do
        echo "{\"messages\": [{\"role\": \"user\", \"content\": \"What is $a + $b?\"}]}"
    done
done > "$sums/train.jsonl"

swiftlite rlhf --rlhf_type grpo --rollout_backend native \
    --model HuggingFaceTB/SmolLM2-135M-Instruct --use_hf true --model_type llama --template chatml \
    --torch_dtype float32 --bf16 false --fp16 false --tuner_type lora --lora_dropout 0 --learning_rate 3e-4 \
    --dataset "$sums/train.jsonl" --dataloader_num_workers 0 \
    --reward_funcs soft_overlong --max_completion_length 24 --soft_cache_length 23 \
    --num_generations 8 --per_device_train_batch_size 8 --gradient_accumulation_steps 1 \
    --max_steps 5 --logging_steps 1 --log_rollout_offpolicy_metrics true --report_to none \
    "$@"
