#include "base/linking.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <span>
#include <string_view>

#include "base/error.h"

namespace torus {
namespace {

// The dynamic linker keeps its addresses as integers.
template <class T>
T* at_address(Elf64_Addr address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

Elf64_Xword dynamic_entry(const link_map& loaded, Elf64_Sxword tag) {
  const Elf64_Dyn* entry = loaded.l_ld;
  while (entry->d_tag != tag && entry->d_tag != DT_NULL) ++entry;
  return entry->d_tag == tag ? entry->d_un.d_val : 0;
}

void overwrite(Elf64_Addr slot, void* function) {
  const auto page = static_cast<Elf64_Addr>(sysconf(_SC_PAGESIZE));
  require(mprotect(at_address<void>(slot - slot % page), page, PROT_READ | PROT_WRITE) == 0,
          "this system does not let a library's calls be redirected");
  *at_address<void*>(slot) = function;
}

}  // namespace

void redirect_calls(const char* library, const char* symbol, void* replacement) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  link_map* loaded = nullptr;
  require(handle != nullptr && dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&loaded)) == 0,
          library, " is not loaded");
  const auto* names = at_address<const char>(dynamic_entry(*loaded, DT_STRTAB));
  const auto* symbols = at_address<const Elf64_Sym>(dynamic_entry(*loaded, DT_SYMTAB));

  // The second list is for a library that was built with -fno-plt.
  bool is_found = false;
  for (const auto& [list, bytes] : {std::pair{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}}) {
    const std::span slots(at_address<const Elf64_Rela>(dynamic_entry(*loaded, list)),
                          dynamic_entry(*loaded, bytes) / sizeof(Elf64_Rela));
    for (const Elf64_Rela& slot : slots) {
      if (std::string_view(names + symbols[ELF64_R_SYM(slot.r_info)].st_name) != symbol) continue;
      overwrite(loaded->l_addr + slot.r_offset, replacement);
      is_found = true;
    }
  }
  require(is_found, library, " makes no call to ", symbol);
}

}  // namespace torus
