#include "jit/compiler.h"

#include <sys/stat.h>

#include <map>
#include <mutex>
#include <string_view>

#include "jit/disk_cache.h"
#include "runtime/libraries.h"

namespace ltgemm {
namespace {

using Options = std::vector<std::string>;

// Every file of `kernels/`, by its path from `cuda/`.
constexpr struct EmbeddedFile {
  const char *path, *text;

  bool IsHeader() const {
    const std::string_view name = path;
    return name.substr(name.size() - 3) != ".cu";
  }
} kEmbeddedFiles[] = {
#include "kernels.inc"
};

struct Cache {
  struct Entry {
    std::mutex mutex;  // Held while compiling, so that several GPUs share one compilation.
    std::string code;  // A cubin or PTX. Empty until it is compiled, and constant from then on.
  };
  std::mutex mutex;  // Guards only the map.
  std::map<std::string, Entry> entries;
};

// Never destroyed, because XLA's threads may outlive static destructors.
Cache& cache = *new Cache;

class Program {
 public:
  explicit Program(const Source& source) {
    std::vector<const char*> paths, texts;
    for (const EmbeddedFile& file : kEmbeddedFiles) {
      if (file.IsHeader()) paths.push_back(file.path), texts.push_back(file.text);
    }
    Check(Rtc().nvrtcCreateProgram(&handle_, source.text.c_str(), source.name.c_str(), paths.size(),
                                   texts.data(), paths.data()),
          "reading a kernel's source");
  }
  Program(const Program&) = delete;
  ~Program() { Rtc().nvrtcDestroyProgram(&handle_); }

  nvrtcResult Compile(const Options& options) {
    std::vector<const char*> pointers;
    for (const std::string& option : options) pointers.push_back(option.c_str());
    return Rtc().nvrtcCompileProgram(handle_, pointers.size(), pointers.data());
  }
  std::string Cubin() const { return Read(Rtc().nvrtcGetCUBINSize, Rtc().nvrtcGetCUBIN); }
  std::string Ptx() const { return Read(Rtc().nvrtcGetPTXSize, Rtc().nvrtcGetPTX); }
  std::string Log() const {
    return Read(Rtc().nvrtcGetProgramLogSize, Rtc().nvrtcGetProgramLog).c_str();  // Drops the NUL.
  }

 private:
  template <typename GetSize, typename Get>
  std::string Read(GetSize get_size, Get get) const {
    size_t size;
    Check(get_size(handle_, &size), "sizing the compiler's output");
    std::string bytes(size, '\0');
    Check(get(handle_, bytes.data()), "reading the compiler's output");
    return bytes;
  }

  nvrtcProgram handle_;
};

Options MakeOptions(const Macros& macros, const std::string& architecture) {
  // Without --no-source-include, NVRTC would also look for headers in the working directory.
  Options options = {"--std=c++17", "--no-source-include", "-arch=" + architecture};
  for (const std::string& macro : macros) options.push_back("-D" + macro);
  return options;
}

std::string RunNvrtc(const Source& source, const Macros& macros, const std::string& architecture) {
  Program program(source);
  const nvrtcResult status = program.Compile(MakeOptions(macros, architecture));
  const std::string log = program.Log(), nvrtc = "NVRTC " + Rtc().Version();
  if (status == NVRTC_ERROR_INVALID_OPTION && log.find("-arch") != log.npos) {
    throw Failure(nvrtc + " does not know the architecture " + architecture);
  }
  if (status == NVRTC_ERROR_BUILTIN_OPERATION_FAILURE) {
    throw Failure(nvrtc + " cannot load its builtins library: " + log);
  }
  Check(status, ("compiling " + source.name + ": " + log).c_str());
  if (architecture.rfind("compute_", 0) == 0) return program.Ptx();
  std::string cubin = program.Cubin();
  if (cubin.empty()) throw Failure(nvrtc + " makes no machine code for " + architecture);
  return cubin;
}

// Everything that the code depends on. Each part follows its length, so none can run into another.
std::string MakeKey(const Source& source, const Options& options) {
  std::string key;
  auto add = [&](const std::string& part) { key += std::to_string(part.size()) + ":" + part; };
  // NVRTC reports no patch level, so the size of its library tells such releases apart.
  struct stat library = {};
  stat(Rtc().Path().c_str(), &library);
  add("NVRTC " + Rtc().Version() + " of " + std::to_string(library.st_size) + " bytes");
  for (const std::string& option : options) add(option);
  for (const EmbeddedFile& file : kEmbeddedFiles) {
    if (file.IsHeader()) add(file.path), add(file.text);
  }
  add(source.name), add(source.text);
  return key;
}

}  // namespace

Source EmbeddedSource(const std::string& name) {
  for (const EmbeddedFile& file : kEmbeddedFiles) {
    if (file.path == "kernels/" + name) return {name, file.text};
  }
  throw Failure("unknown kernel source '" + name + "'");
}

const std::string& Compile(const Source& source, const Macros& macros,
                           const std::string& architecture) {
  const std::string key = MakeKey(source, MakeOptions(macros, architecture));
  std::unique_lock map_lock(cache.mutex);
  Cache::Entry& entry = cache.entries[key];
  map_lock.unlock();

  const std::lock_guard entry_lock(entry.mutex);
  if (entry.code.empty()) entry.code = ReadFromDiskCache(key);
  if (entry.code.empty()) {
    entry.code = RunNvrtc(source, macros, architecture);
    WriteToDiskCache(key, entry.code);
  }
  return entry.code;
}

std::string CheckCompiler(const std::string& architecture) try {
  RunNvrtc({"check.cu", "__global__ void check(int* out) { *out = 1; }"}, {}, architecture);
  return "";
} catch (const std::exception& error) {
  const std::string reason = error.what();
  return reason.substr(0, reason.find('\n'));
}

}  // namespace ltgemm
