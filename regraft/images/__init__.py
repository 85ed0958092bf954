"""Images as part of an example: their marks and token ids, their files, a model's processor, and its features."""
