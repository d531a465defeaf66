"""How a model's conversations are written and read. All of it is learnt by asking the model's chat template."""

from lightrft_like.data.chat.format import ChatFormat, TrainedTurn
from lightrft_like.data.chat.tool_calls import ToolCall

__all__ = ["ChatFormat", "ToolCall", "TrainedTurn"]
