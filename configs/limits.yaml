# splitserve up MODEL --config configs/limits.yaml
max_completion_tokens: 1024
reasoning_max_tokens: 512
response_max_tokens: 512
min_completion_tokens: 1
input_max_tokens: 4096
truncate_prompt_tokens: true
