"""Programs that are linked to ggml, such as whisper.cpp and llama.cpp."""
