/* Routines for the Python package, so that it treats files as the commands do. They are no part of
 * the C API, and may change in any release. */
#pragma once

#include "kerf/runtime.h"

/* NOLINTBEGIN(readability-identifier-naming): this is C. */
#ifdef __cplusplus
extern "C" {
#endif

/* An Output or, without a destination, a Scratch in the temporary folder. `path` lasts as long. */
KERF_API kerf_status *kerf_private_output_open(const char *destination, void **handle,
                                               const char **path);
KERF_API kerf_status *kerf_private_output_commit(void *handle);
KERF_API void kerf_private_output_close(void *handle);
/* Whether `checksum`, from a bundle's manifest, is that of these bytes. */
KERF_API bool kerf_private_has_checksum(const char *bytes, size_t size, const char *checksum);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(readability-identifier-naming) */
