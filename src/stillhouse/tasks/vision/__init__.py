"""Vision-language models: questions about images, ordered frames and video."""
