# loraga ppo configs/ppo.yaml
#
# The task of the grpo recipe, with a critic in place of the groups. It runs on two CPU cores.
defaults: grpo.yaml
output_dir: outputs/ppo

num_generations: 1
critic_learning_rate: 5e-3
critic_lora_rank: 4
critic_target_modules: [layers.2\d.self_attn.q_proj, layers.2\d.self_attn.v_proj]
