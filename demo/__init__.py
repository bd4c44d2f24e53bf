"""kvlog's main job on real files: many producers, and a reader that is killed and resumes."""
