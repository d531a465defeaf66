#!/usr/bin/env bash
# A judge of generated images learns from written critiques. Flags override the configuration.
exec "$(dirname "$0")/../recipe.sh" sft judge/sft "$@"
