/* Adds up squares. With -DSTAGES, each stage's sum, as job info, is added to the next one's tasks.
   With -DMETRICS it has the interface of SPITS 2.0. Arguments: the count, and how task 3 goes wrong. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef void (*push_t)(const void *, long long, const void *);
typedef int (*run_t)(int, const char **, const void *, long long, const void **, long long *);
typedef struct { long next, count, base, sum; const char **argv; } role;

#ifdef METRICS
static int the_metrics;
void *spits_metrics_new(unsigned size) { return &the_metrics; }
#define MORE , const void *metrics
#define CHECK assert(metrics == &the_metrics)
#else
#define MORE
#define CHECK
#endif

static void note(const char *file, long value) {
  FILE *out = fopen(file, "a");
  fprintf(out, "%ld\n", value);
  fclose(out);
}

static role *new_role(const char **argv, const long *info, long long size) {
  assert(strstr(argv[0], "job.so") && (info == NULL) == (size == 0));
  role *self = calloc(1, sizeof(role));
  *self = (role){0, atol(argv[1]), info ? *info : 0, 0, argv};
  return self;
}

static int wrong(role *self, const char *how) { return !strcmp(self->argv[2], how) && access("mended", F_OK); }

void *spits_job_manager_new(int argc, const char **argv, const void *info, long long size MORE) {
  CHECK;
  return new_role(argv, info, size);
}

int spits_job_manager_next_task(role *self, push_t push, const void *context) {
  if (self->next == 3 && wrong(self, "manager")) abort();
  if (self->next == self->count) return 0;
  long task[2] = {-1, -1};
  push(task, sizeof task, context); /* the last push wins */
  task[0] = self->next++, task[1] = self->base;
  push(task, sizeof task, context);
  return 1;
}

void *spits_worker_new(int argc, const char **argv MORE) {
  CHECK;
  return new_role(argv, NULL, 0);
}

int spits_worker_run(role *self, const long *task, long long size, push_t push, const void *context) {
  long result = task[0] * task[0] + task[1];
  int chosen = task[0] == 3 && self->count == 5;
  note("ran", self->count);
  push(&result, sizeof result, context);
  if (chosen && wrong(self, "crash")) *(volatile int *)0 = 1;
  if (chosen && wrong(self, "hold")) note("reached", getpid());
  while (chosen && wrong(self, "hold")) usleep(5000);
  return chosen && wrong(self, "status") ? 9 : 0;
}

void *spits_committer_new(int argc, const char **argv, const void *info, long long size MORE) {
  CHECK;
  return new_role(argv, info, size);
}

int spits_committer_commit_pit(role *self, const long *result, long long size) {
  self->sum += *result;
  return 0;
}

int spits_committer_commit_job(role *self, push_t push, const void *context) {
  char text[32];
  push(text, sprintf(text, "%ld", self->sum) + 1, context);
  return 0;
}

void spits_committer_finalize(role *self) { note("finalized", self->count); }

#ifdef STAGES
int spits_main(int argc, const char **argv, run_t run) {
  const char *counts[] = {"3", "0", argv[1]};
  const void *result;
  long long size;
  long sum = 0;
  for (int stage = 0; stage < 3; stage++) {
    const char *own[] = {argv[0], counts[stage], argv[2]};
    if (run(3, own, stage ? &sum : NULL, stage ? sizeof sum : 0, &result, &size)) return 1;
    printf("stage %d: %ld\n", stage, sum += atol(result));
  }
#ifdef METRICS
  exit(0);
#endif
  return 0;
}
#endif
