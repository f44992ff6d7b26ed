/* A weight's entries in the order in which the direct loops want them. The list lasts for one call. */
#include <stdlib.h>

typedef struct {
    uint32_t offset; /* from its chunk's first plane */
    union {
        float value;
        uint32_t entry; /* for a gradient: its number, counted through the targets */
    };
} Term;

/* What a row or a column of the weight adds to the list number and to the offset of its entries. */
typedef struct {
    uint32_t list, offset;
} Addend;

/* There is a list for each chunk of the source and each output. List i starts at terms[starts[i]]. */
typedef struct {
    const Matrix *targets;
    int target_count, numbered, parts;
    int64_t groups, start, length; /* the rows that count, within each group */
    int64_t lists;
    Addend *by_row, *by_column;
    uint32_t *starts, *cursors; /* `cursors` has a row for each part */
    Term *terms;
} Terms;

/* Count a part's entries, or with `filing`, put them in place. */
SPECIALIZED void sort_part(const Terms *t, int64_t part, const int filing) {
    const Addend *const by_column = t->by_column;
    uint32_t *const cursors = t->cursors + part * t->lists;
    Term *const terms = t->terms;
    const int numbered = t->numbered;
    const int64_t rows = t->groups * t->length, height = t->targets->rows / t->groups;
    int64_t entries[MAX_TARGETS] = {0};
    for (int64_t i = rows * part / t->parts; i < rows * (part + 1) / t->parts; i++) {
        const int64_t row = i / t->length * height + t->start + i % t->length;
        const Addend own = t->by_row[i];
        for (int64_t k = 0, number = 0; k < t->target_count; number += t->targets[k++].count) {
            const Matrix copy = t->targets[k], *w = &copy;
            int64_t entry = seek(w, entries[k], row * w->cols);
            EACH_ENTRY(w, entry, row * w->cols, w->cols) {
                const uint32_t at = cursors[own.list + by_column[place].list]++;
                if (!filing) continue;
                terms[at].offset = own.offset + by_column[place].offset;
                if (numbered) terms[at].entry = number + entry;
                else terms[at].value = w->delta[entry];
            }
            entries[k] = entry;
        }
    }
}

TASK(count_terms_task) { (void)scratch, sort_part(data, index, 0); }
TASK(file_terms_task) { (void)scratch, sort_part(data, index, 1); }

static int64_t count_of(const Terms *t) {
    int64_t count = 0;
    for (int k = 0; k < t->target_count; k++) count += t->targets[k].count;
    return count;
}

/* Make room for the addends, which the caller fills. It frees `by_row` and `terms` in the end. */
static int open_terms(Terms *t) {
    const int64_t rows = t->groups * t->length, cols = t->targets->cols;
    t->parts = MIN(pool_threads(), 1 + count_of(t) / MAX(t->lists, 2048));
    t->by_row = calloc(1, (rows + cols) * sizeof(Addend) + ((t->parts + 1) * t->lists + 1) * sizeof(uint32_t));
    if (!t->by_row) return 0;
    t->by_column = t->by_row + rows;
    t->starts = (uint32_t *)(t->by_column + cols), t->cursors = t->starts + t->lists + 1;
    return 1;
}

/* A counting sort. It is stable, so the count of parts changes nothing. */
static int sort_terms(Terms *t) {
    const double work = 100.0 * count_of(t);
    if (!pool_run(count_terms_task, t, t->parts, work, 0)) return 0;
    uint64_t total = 0;
    for (int64_t list = 0; list < t->lists; t->starts[++list] = total)
        for (uint32_t *cursor = t->cursors + list; cursor < t->cursors + t->parts * t->lists; cursor += t->lists) {
            const uint32_t count = *cursor;
            *cursor = total, total += count;
        }
    if (total > UINT32_MAX || !(t->terms = malloc((total + 1) * sizeof(Term)))) return 0;
    return pool_run(file_terms_task, t, t->parts, work, 0);
}
