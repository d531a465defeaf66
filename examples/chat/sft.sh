#!/usr/bin/env bash
# Fine-tuning on dialogues. Flags override the configuration.
exec "$(dirname "$0")/../recipe.sh" sft chat/sft "$@"
