"""What GRPO and PPO share."""
