#include "jit/disk_cache.h"

// std::filesystem would need a newer libstdc++ than manylinux wheels may assume.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cinttypes>
#include <cstdio>
#include <cstdlib>

namespace ltgemm {
namespace {

constexpr size_t kHashLength = 16;
// A larger file is no entry of ours, and is not read into memory.
constexpr off_t kMaxEntryBytes = 256 << 20;

// 64-bit FNV-1a, in hexadecimal. It detects accidental damage, not tampering.
std::string Hash(const std::string& bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
  char digits[kHashLength + 1];
  std::snprintf(digits, sizeof digits, "%016" PRIx64, hash);
  return digits;
}

// An entry holds its whole key, so neither a hash collision nor a renamed file can give the wrong
// kernel.
std::string Encode(const std::string& key, const std::string& code) {
  return Hash(code) + key + code;
}

// The entry's path, or "" if the cache is off.
std::string PathOf(const std::string& key) {
  const std::string name = "/" + Hash(key) + ".kernel";
  if (const char* chosen = std::getenv("JAX_LTGEMM_CACHE_DIR")) return *chosen ? chosen + name : "";
  const char *xdg = std::getenv("XDG_CACHE_HOME"), *home = std::getenv("HOME");
  if (xdg && *xdg) return xdg + ("/jax_ltgemm" + name);
  return home && *home ? home + ("/.cache/jax_ltgemm" + name) : "";
}

// The contents of a regular file, or "" if it is anything else or cannot be read.
std::string ReadFile(const std::string& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // A pipe must not block.
  if (file < 0) return "";
  std::string bytes;
  struct stat status;
  if (fstat(file, &status) == 0 && S_ISREG(status.st_mode) && status.st_size <= kMaxEntryBytes) {
    bytes.resize(status.st_size);
    if (read(file, bytes.data(), bytes.size()) != status.st_size) bytes.clear();
  }
  close(file);
  return bytes;
}

}  // namespace

std::string ReadFromDiskCache(const std::string& key) {
  const std::string entry = ReadFile(PathOf(key));
  if (entry.size() <= kHashLength + key.size()) return "";
  const std::string code = entry.substr(kHashLength + key.size());
  return entry == Encode(key, code) ? code : "";
}

void WriteToDiskCache(const std::string& key, const std::string& code) {
  const std::string path = PathOf(key), entry = Encode(key, code);
  if (path.empty()) return;
  // Entries are code that will run on the GPU, so new directories and files are private.
  for (size_t end = path.find('/', 1); end != path.npos; end = path.find('/', end + 1)) {
    mkdir(path.substr(0, end).c_str(), 0700);
  }
  // Renaming a finished file is atomic, so a reader never sees half an entry.
  std::string temporary = path + ".XXXXXX";
  const int file = mkostemp(temporary.data(), O_CLOEXEC);
  if (file < 0) return;
  const bool complete = write(file, entry.data(), entry.size()) == ssize_t(entry.size());
  if (close(file) != 0 || !complete || std::rename(temporary.c_str(), path.c_str()) != 0) {
    unlink(temporary.c_str());
  }
}

}  // namespace ltgemm
