# llama-cpp-python loads only the core library, and the rest takes most of the build's time.
set(LLAMA_BUILD_COMMON OFF)
set(LLAVA_BUILD OFF)
