# llama-cpp-python loads only the core library, and the rest takes most of the build's time.
set(LLAMA_BUILD_COMMON OFF)
set(LLAVA_BUILD OFF)
# The GGUF tests' models are tiny, so optimising would cost more time than it saves.
set(CMAKE_C_FLAGS_RELEASE -DNDEBUG)
set(CMAKE_CXX_FLAGS_RELEASE -DNDEBUG)
