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

// PeakResident is the most memory that the child has had, in bytes. Like Usage, it needs Linux.
func (p *Process) PeakResident() (int, error) {
	proc, err := procfs.NewProc(p.PID())
	if err != nil {
		return 0, err
	}
	status, err := proc.NewStatus()
	return int(status.VmHWM), err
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
