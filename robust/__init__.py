"""Voice-cloning protection that adapts to diffusion purifiers."""
