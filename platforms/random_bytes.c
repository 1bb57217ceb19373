// Stands in for bcryptprimitives.dll, which Wine 8 lacks. Extensions in Rust, such as safetensors, take random bytes from it.
unsigned char SystemFunction036(void* bytes, unsigned long count);  // Windows documents it as RtlGenRandom.

__declspec(dllexport) int ProcessPrng(void* bytes, unsigned long long count) { return SystemFunction036(bytes, count); }
