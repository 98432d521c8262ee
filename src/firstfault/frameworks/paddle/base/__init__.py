"""The framework's private APIs, its tensors' values, and facts about its operations."""
