// Go Asynq as a contender: `asynq work` serves a job's tasks and `asynq produce` enqueues them.
// It mirrors workload.py and produce.py, and shares the ledger that ../../job.py describes.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"github.com/hibiken/asynq"
)

const (
	opening    = `{"text":"`
	closing    = `"}`
	digits     = 8
	entryBytes = 8 + 8 + 1
	gap        = 5 * time.Millisecond
)

var job struct {
	URL, Folder, Handler, Mode                 string
	Concurrency, Size, First, Count, Producers int
	Unique                                     bool
	Delay, Sleep                               float64
}

var (
	due, ran []float64
	runs     []byte
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func now() float64 { return float64(time.Now().UnixNano()) / 1e9 }

func openLedger() {
	file := must(os.OpenFile(filepath.Join(job.Folder, "ledger"), os.O_RDWR, 0))
	size := int(must(file.Stat()).Size())
	view := must(syscall.Mmap(int(file.Fd()), 0, size, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED))
	tasks := size / entryBytes
	times := unsafe.Slice((*float64)(unsafe.Pointer(&view[0])), 2*tasks)
	due, ran, runs = times[:tasks], times[tasks:], view[16*tasks:]
}

func handle(_ context.Context, task *asynq.Task) error {
	if job.Sleep > 0 {
		time.Sleep(time.Duration(job.Sleep * float64(time.Second)))
	}
	number := must(strconv.Atoi(string(task.Payload()[len(opening):][:digits])))
	ran[number] = now()
	runs[number]++
	return nil
}

func produce(client *asynq.Client) {
	padding := strings.Repeat("x", job.Size-len(opening)-digits-len(closing))
	var options []asynq.Option
	if job.Unique {
		options = append(options, asynq.Unique(time.Hour))
	}
	if job.Delay > 0 {
		options = append(options, asynq.ProcessIn(time.Duration(job.Delay*float64(time.Second))))
	}
	producers := 1
	if job.Mode == "concurrent" || job.Mode == "bulk" {
		producers = job.Producers
	}
	send := func(first, end int) {
		var group sync.WaitGroup
		for offset := range producers {
			group.Go(func() {
				for number := first + offset; number < end; number += producers {
					if job.Mode == "paced" {
						time.Sleep(gap)
						due[number] = now() + job.Delay
					}
					payload := fmt.Appendf(nil, "%s%0*d%s%s", opening, digits, number, padding, closing)
					must(client.Enqueue(asynq.NewTask("bench", payload), options...))
				}
			})
		}
		group.Wait()
	}
	warmUp := job.Count / 10
	send(job.First, job.First+warmUp)
	start := time.Now()
	send(job.First+warmUp, job.First+job.Count)
	fmt.Println(float64(job.Count-warmUp) / time.Since(start).Seconds())
}

func main() {
	check(json.Unmarshal([]byte(os.Getenv("BENCH_JOB")), &job))
	openLedger()
	redis := must(asynq.ParseRedisURI(job.URL))
	if os.Args[1] == "produce" {
		produce(asynq.NewClient(redis))
		return
	}
	server := asynq.NewServer(redis, asynq.Config{Concurrency: job.Concurrency, LogLevel: asynq.WarnLevel})
	check(server.Run(asynq.HandlerFunc(handle)))
}
