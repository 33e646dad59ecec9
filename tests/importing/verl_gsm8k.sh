#!/usr/bin/env bash
# GRPO on GSM8K. Don't set data.train_batch_size=1 here.
set -x
touch it-ran

export MODEL=${MODEL:-"Qwen/Qwen2.5-0.5B-Instruct"}
data="${DATA_DIR:-$HOME/data}/gsm8k"
batch=4
train_files="['$data/train-0.parquet', '$data/train-1.parquet']"

ROLLOUT=(
    actor_rollout_ref.rollout.name=vllm
    actor_rollout_ref.rollout.n=4  # completions for each prompt
    actor_rollout_ref.rollout.tensor_model_parallel_size=2
    actor_rollout_ref.rollout.gpu_memory_utilization=0.6
)

python3 -m verl.trainer.main_ppo \
    algorithm.adv_estimator=grpo \
    data.train_files="$train_files" \
    data.val_files=$data/test.parquet \
    data.train_batch_size=${batch} \
    data.max_prompt_length=$((2 * 200)) \
    data.max_response_length=8 \
    data.filter_overlong_prompts=True \
    data.truncation='error' \
    actor_rollout_ref.model.path="${MODEL}" \
    actor_rollout_ref.model.use_remove_padding=True \
    actor_rollout_ref.actor.optim.lr=1e-6 \
    actor_rollout_ref.actor.optim.lr_warmup_steps_ratio=0.25 \
    actor_rollout_ref.actor.ppo_mini_batch_size=$((batch / 2)) \
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=40 \
    actor_rollout_ref.actor.use_kl_loss=True \
    actor_rollout_ref.actor.kl_loss_type=low_var_kl \
    actor_rollout_ref.actor.clip_ratio_high=0.28 \
    actor_rollout_ref.actor.entropy_coeff=0 \
    +actor_rollout_ref.ref.fsdp_config.param_offload=True \
    "${ROLLOUT[@]}" \
    algorithm.use_kl_in_reward=False \
    trainer.logger='["console"]' \
    trainer.experiment_name="gsm8k-$(date +%F)" \
    trainer.n_gpus_per_node=2 \
    trainer.save_freq=20 \
    trainer.test_freq=5 \
    trainer.total_epochs=2 "$@" 2>&1 | tee train.log
