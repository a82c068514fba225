# Usage: Rscript dbarts.R DIRECTORY COLUMN_COUNT BURN_IN_COUNT DRAW_COUNT
# The files in DIRECTORY hold float64 values in column-major order.
arguments <- commandArgs(TRUE)
directory <- arguments[1]
column_count <- as.integer(arguments[2])
burn_in_count <- as.integer(arguments[3])
draw_count <- as.integer(arguments[4])
read_doubles <- function(name) {
  path <- file.path(directory, name)
  readBin(path, "double", file.size(path) / 8)
}
x <- matrix(read_doubles("X"), ncol = column_count)
x_test <- matrix(read_doubles("X_test"), ncol = column_count)
y <- read_doubles("y")
invisible(loadNamespace("dbarts"))
fit_time <- system.time(model <- dbarts::bart2(
  x, y, k = 2, n.trees = 200L, n.burn = burn_in_count, n.samples = draw_count, n.chains = 1L,
  n.threads = 1L, keepTrees = TRUE, keepTrainingFits = FALSE, verbose = FALSE, seed = 0L
))
predict_time <- system.time(draws <- predict(model, x_test))
output <- c(fit_time[["elapsed"]], predict_time[["elapsed"]], t(draws))
writeBin(output, file.path(directory, "output"))
