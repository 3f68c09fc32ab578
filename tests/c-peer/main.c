/* A UCX program in plain C, for tests and benchmarks: c-peer MODE [NAME=VALUE...] */
#include "peer.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct {
    const char *name;
    void (*run)(void);
} MODES[] = {
    {"blocks", blocks_mode},
    {"ping", ping_mode},
    {"stream", stream_mode},
    {"interop", interop_mode},
    {"echo", echo_mode},
    {"version", version_mode},
};

static char **options;

const char *option(const char *name, const char *fallback)
{
    size_t length = strlen(name);
    for (char **each = options; *each; each++) {
        if (strncmp(*each, name, length) == 0 && (*each)[length] == '=') {
            return *each + length + 1;
        }
    }
    if (fallback == NULL) {
        fail("the argument %s=VALUE is missing", name);
    }
    return fallback;
}

size_t option_number(const char *name, const char *fallback)
{
    const char *text = option(name, fallback);
    char *end;
    size_t number = strtoull(text, &end, 0);
    if (end == text || *end != '\0') {
        fail("%s=%s is not a number", name, text);
    }
    return number;
}

int option_is(const char *name, const char *value)
{
    return strcmp(option(name, ""), value) == 0;
}

void version_mode(void)
{
    puts(ucp_get_version_string());
}

int main(int count, char **arguments)
{
    size_t modes = sizeof MODES / sizeof *MODES;
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (size_t i = 0; count > 1 && i < modes; i++) {
        if (strcmp(arguments[1], MODES[i].name) == 0) {
            options = arguments + 2;
            MODES[i].run();
            return 0;
        }
    }
    fputs("usage: c-peer MODE [NAME=VALUE...]\nmodes:", stderr);
    for (size_t i = 0; i < modes; i++) {
        fprintf(stderr, " %s", MODES[i].name);
    }
    fputc('\n', stderr);
    return 2;
}
