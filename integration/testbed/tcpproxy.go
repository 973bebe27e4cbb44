package testbed

import (
	"context"
	"io"
	"net"
	"sync"
	"sync/atomic"
)

// TCPProxy forwards connections to one address, and can cut or freeze them.
type TCPProxy struct {
	// Address is the host and port to connect to.
	Address string

	target string
	frozen gate

	mu  sync.Mutex
	cut func() // nil while cut
	tap atomic.Pointer[func() io.Writer]
}

// NewTCPProxy starts forwarding to target, a host and port.
func NewTCPProxy(t T, target string) *TCPProxy {
	t.Helper()
	p := &TCPProxy{Address: FreeAddress(t), target: target}
	t.Cleanup(p.Cut)
	p.Restore(t)
	return p
}

// Cut closes every connection and refuses new ones, as a dead server does.
func (p *TCPProxy) Cut() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.cut != nil {
		p.cut()
		p.cut = nil
	}
}

// Freeze keeps connections open but passes nothing, as a network partition does.
func (p *TCPProxy) Freeze() { p.frozen.shut() }

// Tap copies each direction of each later connection to a writer from open. Nil ends that.
func (p *TCPProxy) Tap(open func() io.Writer) { p.tap.Store(&open) }

// Restore undoes Cut and Freeze.
func (p *TCPProxy) Restore(t T) {
	t.Helper()
	p.frozen.open()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.cut != nil {
		return
	}
	awaitFree(t, p.Address)
	listener, err := net.Listen("tcp", p.Address)
	Must(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	p.cut = func() {
		cancel()
		_ = listener.Close()
		running.Wait()
	}
	running.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			running.Go(func() { p.forward(ctx, conn) })
		}
	})
}

func (p *TCPProxy) forward(ctx context.Context, client net.Conn) {
	defer client.Close()
	server, err := new(net.Dialer).DialContext(ctx, "tcp", p.target)
	if err != nil {
		return
	}
	defer server.Close()

	ended := make(chan struct{}, 2)
	pipe := func(to io.Writer, from net.Conn) {
		if open := p.tap.Load(); open != nil && *open != nil {
			to = io.MultiWriter((*open)(), to)
		}
		_, _ = io.Copy(to, gatedReader{from, func() error { return p.frozen.pass(ctx) }})
		ended <- struct{}{}
	}
	go pipe(client, server)
	go pipe(server, client)
	select {
	case <-ended:
	case <-ctx.Done():
	}
}

// gate holds callers of pass while it is shut. The zero value is open.
type gate struct {
	mu     sync.Mutex
	opened chan struct{} // nil while open
}

func (g *gate) shut() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.opened == nil {
		g.opened = make(chan struct{})
	}
}

func (g *gate) open() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.opened != nil {
		close(g.opened)
		g.opened = nil
	}
}

func (g *gate) pass(ctx context.Context) error {
	g.mu.Lock()
	opened := g.opened
	g.mu.Unlock()
	if opened == nil {
		return nil
	}
	select {
	case <-opened:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// gatedReader calls wait before it hands over what it has read.
type gatedReader struct {
	io.ReadCloser
	wait func() error
}

func (r gatedReader) Read(buffer []byte) (int, error) {
	n, err := r.ReadCloser.Read(buffer)
	if waitErr := r.wait(); waitErr != nil {
		return 0, waitErr
	}
	return n, err
}
