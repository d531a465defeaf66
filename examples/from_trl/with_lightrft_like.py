from task import brevity, correctness, dataset

import lightrft_like

config = {
    "model": {
        "path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    },
    "run": {
        "output_dir": "out/with_lightrft_like",
        "max_steps": 8,
    },
    "rollout": {
        "prompts_per_step": 2,  # 16 / 8
        "group_size": 8,
        "max_new_tokens": 12,
    },
    "optim": {
        "optimizer": "adamw_8bit",
        "learning_rate": 1e-5,
        "schedule": "cosine",
        "warmup_steps": 2,
    },
    "algorithm": {  # TRL's defaults
        "kl_coef": 0,
        "reduction": "token_mean",
        "std_epsilon": 1e-4,
    },
}
result = lightrft_like.train(
    config,
    rewards=[correctness, brevity],
    data=dataset,
)
