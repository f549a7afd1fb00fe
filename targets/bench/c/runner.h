/* What runner.c needs of a runtime. Failures print a line and exit. */
#include "internal.h"

void fail(const char *what, const char *why);
/* Returns the size of the vocabulary. `arguments` start with the model's path. */
int backend_open(char **arguments, int threads, int context, const char **name);
/* The last token's logits. */
const float *backend_feed(const int32_t *ids, int count, int position);
