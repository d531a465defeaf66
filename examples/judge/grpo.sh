#!/usr/bin/env bash
# After sft.sh, GRPO rewards the judge's right verdicts. Flags override the configuration.
exec "$(dirname "$0")/../recipe.sh" train judge/grpo "$@"
