"""Answers with no host: from the logits of a camera frame to pins and a line of text."""
