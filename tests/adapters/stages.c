/* A job binary that sums squares. Its arguments are the task count and the fault to inject at task 3;
   the fault is disabled once a file named "fixed" exists.
   With -DSTAGES, each stage's sum is passed as job info and added to the next stage's tasks.
   With -DMETRICS, it has the interface of SPITS 2.0. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef void (*push_t)(const void *, long long, const void *);
typedef int (*run_t)(int, const char **, const void *, long long, const void **, long long *);
typedef struct { long next, count, base, sum; const char **argv; } state_t;

#ifdef METRICS
static int metrics_handle;
void *spits_metrics_new(unsigned size) { return &metrics_handle; }
#define METRICS_PARAMETER , const void *metrics
#define ASSERT_METRICS assert(metrics == &metrics_handle)
#else
#define METRICS_PARAMETER
#define ASSERT_METRICS
#endif

static void append_line(const char *path, long value) {
  FILE *file = fopen(path, "a");
  fprintf(file, "%ld\n", value);
  fclose(file);
}

static state_t *create_state(const char **argv, const long *info, long long size) {
  assert(strstr(argv[0], "job.so") && (info == NULL) == (size == 0));
  state_t *self = calloc(1, sizeof(state_t));
  *self = (state_t){0, atol(argv[1]), info ? *info : 0, 0, argv};
  return self;
}

static int has_fault(state_t *self, const char *fault) {
  return !strcmp(self->argv[2], fault) && access("fixed", F_OK);
}

void *spits_job_manager_new(int argc, const char **argv, const void *info, long long size METRICS_PARAMETER) {
  ASSERT_METRICS;
  return create_state(argv, info, size);
}

int spits_job_manager_next_task(state_t *self, push_t push, const void *context) {
  if (self->next == 3 && has_fault(self, "manager")) abort();
  if (self->next == self->count) return 0;
  long task[2] = {-1, -1};
  push(task, sizeof task, context); /* the last push wins */
  task[0] = self->next++, task[1] = self->base;
  push(task, sizeof task, context);
  return 1;
}

void *spits_worker_new(int argc, const char **argv METRICS_PARAMETER) {
  ASSERT_METRICS;
  return create_state(argv, NULL, 0);
}

int spits_worker_run(state_t *self, const long *task, long long size, push_t push, const void *context) {
  long result = task[0] * task[0] + task[1];
  int is_faulty_task = task[0] == 3 && self->count == 5;
  append_line("ran", self->count);
  push(&result, sizeof result, context);
  if (is_faulty_task && has_fault(self, "crash")) *(volatile int *)0 = 1;
  if (is_faulty_task && has_fault(self, "block")) append_line("waiting", getpid());
  while (is_faulty_task && has_fault(self, "block")) usleep(5000);
  return is_faulty_task && has_fault(self, "status") ? 9 : 0;
}

void *spits_committer_new(int argc, const char **argv, const void *info, long long size METRICS_PARAMETER) {
  ASSERT_METRICS;
  return create_state(argv, info, size);
}

int spits_committer_commit_pit(state_t *self, const long *result, long long size) {
  self->sum += *result;
  return 0;
}

int spits_committer_commit_job(state_t *self, push_t push, const void *context) {
  char text[32];
  push(text, sprintf(text, "%ld", self->sum) + 1, context);
  return 0;
}

void spits_committer_finalize(state_t *self) { append_line("finalized", self->count); }

#ifdef STAGES
int spits_main(int argc, const char **argv, run_t run) {
  const char *counts[] = {"3", "0", argv[1]};
  const void *result;
  long long size;
  long sum = 0;
  for (int stage = 0; stage < 3; stage++) {
    const char *stage_argv[] = {argv[0], counts[stage], argv[2]};
    if (run(3, stage_argv, stage ? &sum : NULL, stage ? sizeof sum : 0, &result, &size)) return 1;
    printf("stage %d: %ld\n", stage, sum += atol(result));
  }
#ifdef METRICS
  exit(0);
#endif
  return 0;
}
#endif
