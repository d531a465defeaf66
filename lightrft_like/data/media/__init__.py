"""Images, video and audio: where they go in a conversation, and how they are decoded."""
