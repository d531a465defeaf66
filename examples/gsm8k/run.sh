#!/usr/bin/env bash
# GRPO on GSM8K. Flags override the configuration.
exec "$(dirname "$0")/../recipe.sh" train gsm8k/grpo "$@"
