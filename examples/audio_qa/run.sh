#!/usr/bin/env bash
# GRPO on questions about sounds. Flags override the configuration.
exec "$(dirname "$0")/../recipe.sh" train audio_qa/grpo "$@"
