//! One of our two ranks.
//!
//! It prints its address and reads both. Then it answers each line "BYTES CALLS" with the seconds
//! that each call took, until its input ends.

use std::io::stdin;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use ringkeeper_worker::{Abort, Communicator};

use crate::words;

const WARM_UP: i32 = 2;

pub fn run(rank: usize) -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    println!("{}", listener.local_addr()?);
    let mut lines = stdin().lines();
    let addresses = words(&lines.next().context("no addresses")??)?;
    let mut ring = Communicator::over_tcp(listener, rank, &addresses, &[0; 32], Abort::new()?)?
        .with_deadline(Duration::from_mins(2));
    for line in lines {
        let [bytes, calls] = words(&line?)?[..] else { bail!("expected BYTES CALLS") };
        let seconds = measure(&mut ring, bytes, calls as i32)?;
        println!("{}", seconds.iter().map(f64::to_string).collect::<Vec<_>>().join(" "));
    }
    Ok(())
}

fn measure(ring: &mut Communicator, bytes: usize, calls: i32) -> Result<Vec<f64>> {
    // Each call doubles the values. From here they stay exact, so the last result checks all.
    let smallest = 2_f64.powi(-120);
    let mut data = vec![(ring.rank() + 1) as f32 * smallest as f32; bytes / 4];
    let mut seconds = Vec::new();
    for _ in 0..WARM_UP + calls {
        let start = Instant::now();
        ring.all_reduce(&mut data)?;
        seconds.push(start.elapsed().as_secs_f64());
    }
    let expected = (1.5 * smallest * 2_f64.powi(WARM_UP + calls)) as f32;
    ensure!(expected.is_finite() && data.iter().all(|&sum| sum == expected), "our sum is wrong");
    Ok(seconds.split_off(WARM_UP as usize))
}
