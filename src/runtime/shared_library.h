// Loads shared libraries, which then stay loaded, since threads may be running their code.
#pragma once

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

#include <filesystem>
#include <stdexcept>
#include <string>

namespace imbrex {

// Paths are in UTF-8. `what` names the library in an error.
template <class Function>
Function* load_function(const std::string& path, const char* symbol, const std::string& what) {
#ifdef _WIN32
  const HMODULE library = LoadLibraryW(std::filesystem::u8path(path).c_str());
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
  std::wstring path(UNICODE_STRING_MAX_CHARS, 0);
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, static_cast<const wchar_t*>(address), &library);
  path.resize(GetModuleFileNameW(library, path.data(), UNICODE_STRING_MAX_CHARS));
  const std::string file = std::filesystem::path(path).u8string();
  return file.substr(0, file.rfind('\\') + 1);
#else
  Dl_info library{};
  const std::string file = dladdr(address, &library) != 0 ? library.dli_fname : "";
  return file.substr(0, file.rfind('/') + 1);
#endif
}

}  // namespace imbrex
