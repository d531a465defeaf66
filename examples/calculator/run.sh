#!/usr/bin/env bash
# GRPO with a tool. Flags override the configuration.
exec "$(dirname "$0")/../recipe.sh" train calculator/grpo "$@"
