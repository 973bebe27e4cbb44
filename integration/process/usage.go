package process

import (
	"time"

	"github.com/prometheus/procfs"
)

// Usage is what a running child has used.
type Usage struct {
	CPU time.Duration
	// Resident is its memory now, in bytes.
	Resident int
}

// Usage reads /proc, and so fails on systems other than Linux.
func (p *Process) Usage() (Usage, error) {
	proc, err := procfs.NewProc(p.PID())
	if err != nil {
		return Usage{}, err
	}
	stat, err := proc.Stat()
	return Usage{CPU: time.Duration(stat.CPUTime() * float64(time.Second)), Resident: stat.ResidentMemory()}, err
}
