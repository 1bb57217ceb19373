// Loads shared libraries, which then stay loaded, since threads may be running their code.
#pragma once

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

#include <stdexcept>
#include <string>

namespace imbrex {

// `what` names the library in an error.
template <class Function>
Function* load_function(const std::string& path, const char* symbol, const std::string& what) {
#ifdef _WIN32
  const HMODULE library = LoadLibraryA(path.c_str());
  auto* found = reinterpret_cast<void*>(library != nullptr ? GetProcAddress(library, symbol) : nullptr);
  const auto cause = [] { return "error " + std::to_string(GetLastError()); };
#else
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* found = library != nullptr ? dlsym(library, symbol) : nullptr;
  const auto cause = [] { return std::string(dlerror()); };  // NOLINT(concurrency-mt-unsafe): it is per thread
#endif
  if (found == nullptr) throw std::runtime_error("imbrex cannot load " + what + ": " + cause());
  return reinterpret_cast<Function*>(found);
}

// Returns the folder of the library that holds this address, with its last separator.
inline std::string folder_of_library(void* address) {
#ifdef _WIN32
  HMODULE library = nullptr;
  char path[MAX_PATH] = {};
  GetModuleHandleExA(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, static_cast<const char*>(address), &library);
  const std::string file(path, GetModuleFileNameA(library, path, MAX_PATH));
  return file.substr(0, file.rfind('\\') + 1);
#else
  Dl_info library{};
  const std::string file = dladdr(address, &library) != 0 ? library.dli_fname : "";
  return file.substr(0, file.rfind('/') + 1);
#endif
}

}  // namespace imbrex
